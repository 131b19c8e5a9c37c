"""`yolov8-uq train`, from a checkout or under torchrun."""

import sys

from yolov8_uq.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
