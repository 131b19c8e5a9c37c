"""`python -m yolov8_uq`, which is also how torchrun starts an installed package."""

from yolov8_uq.commands.main import main

if __name__ == "__main__":
    raise SystemExit(main())
