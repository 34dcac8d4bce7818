"""Clustering, the number of classes, outliers and confidence, on any embeddings."""
