name: Nightly GPU

# No trigger may be one that a fork can pull: this runs on our own machine.
on:
  schedule:
    - cron: "23 1 * * *"
  workflow_dispatch:
    inputs:
      seed:
        description: Repeat the night that had this seed
        type: string
      let-go:
        description: Stop expecting the lost checks whose line has all these words, or "all"
        type: string

permissions: {}

concurrency:
  group: nightly-gpu
  cancel-in-progress: false

jobs:
  nightly:
    # A schedule always runs the default branch. A manual run could name any other.
    if: >-
      !github.event.repository.fork &&
      (github.event_name == 'schedule' || github.ref == format('refs/heads/{0}', github.event.repository.default_branch))
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 510
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Run the nightly job
        timeout-minutes: 480 # less than the job's, so that the report is still uploaded
        env:
          SEED: ${{ inputs.seed }}
          LET_GO: ${{ inputs.let-go }}
        # The state lies outside the workspace, which each checkout cleans. With exec, a cancellation reaches the job.
        run: >-
          exec scripts/nightly --state "$HOME/.local/state/inferdiff/$GITHUB_REPOSITORY_ID"
          ${SEED:+"--seed=$SEED"} ${LET_GO:+"--let-go=$LET_GO"}
      - name: Upload the report
        if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: nightly-${{ github.run_number }}-${{ github.run_attempt }}
          path: |
            reports/nightly
            !reports/nightly/parts/*/examples
          retention-days: 30
