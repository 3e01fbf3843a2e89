name: inferdiff
description: Check a language model or a converted file, and post the verdict in the job's summary.

inputs:
  model:
    description: What to check. A hub id, a folder, a GGUF file, a server's URL or a file of scores.
    default: ""
  command:
    description: A server's launch command, quoted as in a shell. inferdiff starts and checks it, and needs no model.
    default: ""
  reference:
    description: The original to compare it with, for a converted model or a server.
    default: ""
  arguments:
    description: Further options of inferdiff, quoted as in a shell, such as --minutes 5.
    default: ""
  extras:
    description: Extras of the package to install, such as llamacpp,outlines.
    default: ""
  out:
    description: The folder that gets the report.
    default: reports/latest
  python:
    description: The interpreter to install into. The torch and transformers that it has are checked, and never replaced.
    default: python3

outputs:
  exit-code:
    description: 0 without a finding, 1 with one, and 2 for bad input or no verdict.
    value: ${{ steps.check.outputs.exit-code || steps.install.outputs.exit-code }}

runs:
  using: composite
  steps:
    - name: Install inferdiff
      id: install
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        EXTRAS: ${{ inputs.extras }}
      run: '"$PYTHON" "$GITHUB_ACTION_PATH/scripts/action_install.py"'
    - name: Check
      id: check
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        MODEL: ${{ inputs.model }}
        COMMAND: ${{ inputs.command }}
        REFERENCE: ${{ inputs.reference }}
        ARGUMENTS: ${{ inputs.arguments }}
        OUT: ${{ inputs.out }}
      run: '"$PYTHON" -P "$GITHUB_ACTION_PATH/scripts/action.py"'
