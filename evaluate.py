"""`yolov8-uq evaluate`, from a checkout or under torchrun."""

import sys

from yolov8_uq.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
