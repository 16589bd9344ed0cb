"""Times BERT-large's whole pretraining step: both losses, dropout, LAMB and float32 masters.

    PEER=torch python benchmarks/bert_train.py

Settings: BS (16), SEQ_LEN (512, of which 76 are masked), LAYERS (24), CNT (timed calls, 10),
DISABLE_DROPOUT, DEFAULT_FLOAT (BFLOAT16; one type or several), ALLOW_TF32, PEER.
"""

from __future__ import annotations

from collections.abc import Callable

import whole_step
import workloads

from extra.models.bert import BertForPretraining
from minigrad import Tensor, nn


def build(dtype: str) -> Callable[..., Tensor]:
    model = BertForPretraining(
        num_hidden_layers=workloads.count("LAYERS", 24),
        hidden_dropout_prob=workloads.dropout(),
        attention_probs_dropout_prob=workloads.dropout(),
    )
    optimizer = nn.optim.LAMB(nn.state.get_parameters(model), lr=1e-4, weight_decay=0.01)
    trainer = nn.training.Trainer(optimizer, dtype=dtype)

    def step(*batch: Tensor) -> Tensor:
        *inputs, words, follows = batch
        return trainer.step(model.loss(*model(*inputs), words, follows))

    return step


if __name__ == "__main__":
    workloads.run_main(lambda: whole_step.report("bert_train", build, workloads.bert_batch))
