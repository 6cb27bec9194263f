"""torch.nn's Embedding and EmbeddingBag, with their weights on the servers."""

from gradwire.torch._embedding.modules import Embedding, EmbeddingBag, load_embeddings, save_embeddings

__all__ = ["Embedding", "EmbeddingBag", "load_embeddings", "save_embeddings"]
