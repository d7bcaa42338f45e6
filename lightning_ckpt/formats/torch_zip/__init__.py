"""The file layout: the zip archive that `torch.save` writes."""
