"""Everything that a TRL release can break: private names, data layouts and loss formulas.

`trainer_adapter.py` overrides TRL's private methods. `tests/test_contract.py` checks this package against TRL.
"""

from importlib.metadata import version


def require_supported_trl() -> None:
    """Raise `ImportError` unless TRL 1.21 is installed. Its private methods change between minor releases."""
    if not (actual := version("trl")).startswith("1.21."):
        raise ImportError(f"trl_entropy needs TRL 1.21, but {actual} is installed. Run: pip install 'trl>=1.21,<1.22'")
