"""The CDKTF app: the stacks of the workspace in the current folder."""

from stacks.app import main

if __name__ == "__main__":
    main()
