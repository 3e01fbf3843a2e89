"""Run a check under published releases of a package: to bisect a finding, or to replay a known bug and its fix."""
