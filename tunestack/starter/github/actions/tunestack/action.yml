name: Set up tunestack
description: Installs tunestack and, given an account, signs in to Google Cloud without a key.
inputs:
  requirement:
    description: What pip installs, such as `tunestack @ git+https://github.com/OWNER/tunestack@COMMIT`.
    required: true
  provider:
    description: The Workload Identity provider.
    default: ""
  account:
    description: The service account to act as.
    default: ""
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"
    - run: python -m pip install --quiet "$REQUIREMENT"
      shell: bash
      env:
        REQUIREMENT: ${{ inputs.requirement }}
    - if: inputs.account != ''
      uses: google-github-actions/auth@v3
      with:
        workload_identity_provider: ${{ inputs.provider }}
        service_account: ${{ inputs.account }}
