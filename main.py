"""Runs hopejax from a checkout: `python main.py --config=configs/cifar10_hope.py`."""

from hopejax.cli import main

if __name__ == "__main__":
    main()
