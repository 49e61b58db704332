import sys

from trainer.launch.pod import main

sys.exit(main(sys.argv[1:]))
