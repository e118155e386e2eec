"""The weights that sum token losses into one number."""

from torch import Tensor

from trainer.algorithms.config import LossAggregation


def loss_weights(mask_BT: Tensor, mode: LossAggregation, max_response_tokens: int) -> Tensor:
    """The weight of each token in the loss of a mini-batch.

    Every aggregation is a weighted sum. With the weights fixed for the whole mini-batch, it can be
    cut into micro-batches, or shared between workers, without changing the gradient.
    """
    real_BT = mask_BT.float()
    responses = len(real_BT)
    match mode:
        case "token-mean":
            return real_BT / real_BT.sum()
        case "token-sum":
            return real_BT
        case "seq-mean-token-sum":
            return real_BT / responses
        case "seq-mean-token-mean":
            return real_BT / (responses * real_BT.sum(1, keepdim=True))
        case "seq-mean-token-sum-norm":
            return real_BT / (responses * max_response_tokens)
