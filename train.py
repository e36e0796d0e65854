"""The same as `fedprompt train`."""

import sys

from fed.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
