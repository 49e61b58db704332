# Takes an environment down, and keeps its results: by hand, or at night if it has `github.nightly_down` and is idle.
name: Teardown

on:
  schedule:
    - cron: "17 2 * * *"  # UTC
  workflow_dispatch:
    inputs:
      environment:
        description: The environment to take down. Its active runs are stopped
        required: true

permissions:
  contents: read

jobs:
  environments:
    if: vars.TUNESTACK_REQUIREMENT != ''
    uses: ./.github/workflows/environments.yml
    with:
      only: ${{ inputs.environment }}

  teardown:
    name: Take ${{ matrix.env.name }} down
    needs: environments
    if: needs.environments.outputs.list != '[]'
    strategy:
      fail-fast: false
      matrix:
        env: ${{ fromJSON(needs.environments.outputs.list) }}
    concurrency:
      group: tunestack-${{ matrix.env.name }}
      cancel-in-progress: false
    permissions:
      contents: read
      id-token: write
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/tunestack
        with:
          requirement: ${{ vars.TUNESTACK_REQUIREMENT }}
          provider: ${{ matrix.env.provider }}
          account: ${{ matrix.env.deployer }}
      - name: Take it down
        env:
          NAME: ${{ matrix.env.name }}
          EVENT: ${{ github.event_name }}
        run: |
          options=(--env "$NAME" --yes)
          if [ "$EVENT" = schedule ]; then options+=(--if-idle); fi
          tunestack down "${options[@]}"
