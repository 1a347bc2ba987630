"""Validates input records, hashes their features, and packs them with their partition's watermark."""
