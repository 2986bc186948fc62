"""Hopper kernels: TMA, wgmma and warp specialisation."""
