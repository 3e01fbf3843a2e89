"""The checks in suites/ bring their own conftest. This one serves the tests of inferdiff itself."""

pytest_plugins = ["pytester"]
