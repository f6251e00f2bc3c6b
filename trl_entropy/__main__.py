"""Entry point for `python -m trl_entropy`, as used by `accelerate launch -m` and `torchrun -m`."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
