"""From examples to tensors: prompts, image sizes, packing, and the check of rows."""
