"""Encoders that turn an image into tokens, and the masked autoencoders that pretrain them."""
