"""Packs sequences into one, without padding and with each shared prefix once."""
