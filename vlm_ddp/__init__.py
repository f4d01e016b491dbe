"""What a first reader of the four scripts can skip, one concept a file."""

from vlm_ddp.util import remote_code

remote_code.block_hub_kernels()  # here, because every command and every rank imports this package
