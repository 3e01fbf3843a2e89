"""An engine with a format of its own. test_new_engine.py copies this folder into the package's engines/."""
