"""Recurrent layers in plain torch, and the records that their kernels take too."""
