"""Decoding images, PDFs and clips."""
