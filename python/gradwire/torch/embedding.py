"""torch.nn's Embedding and EmbeddingBag, and a collection of bags, with their weights on the servers."""

from gradwire.torch._embedding.collection import EmbeddingBagCollection
from gradwire.torch._embedding.modules import Embedding, EmbeddingBag, load_embeddings, save_embeddings

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "load_embeddings", "save_embeddings"]
