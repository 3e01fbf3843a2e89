"""From a finding to its cause: shrink, localise, reproduce, bisect."""
