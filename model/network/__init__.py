"""GBDT2NN, CatNN and DeepGBM in torch, beside their twins in NumPy."""
