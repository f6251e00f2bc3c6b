"""The entropy methods: controllers, token selection and replay. They depend on neither the trainer nor the model.

`config.py` imports this package, so its modules import `EntropyGRPOConfig` only for type checking.
"""
