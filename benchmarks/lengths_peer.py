"""The fine-tuning run of lengths.py in eager PyTorch: transformers' BERT under autocast.

python benchmarks/lengths_peer.py cuda bfloat16
"""

from __future__ import annotations

import json
import sys
import time

import torch
import workloads
from peer_imports import transformers


def main() -> bool:
    device, dtype = sys.argv[1], getattr(torch, sys.argv[2])
    layers, batches = workloads.count("LAYERS", 12), workloads.finetune_batches()
    config = transformers.BertConfig(**workloads.BERT_BASE, num_hidden_layers=layers)
    with torch.device(device):
        model = transformers.BertForSequenceClassification(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)

    @workloads.timing()
    def run() -> float:
        start = time.perf_counter()
        for batch in batches:
            ids, mask, labels = (torch.from_numpy(each).long().to(device) for each in batch)
            optimizer.zero_grad()
            with torch.autocast(device, dtype, enabled=dtype.itemsize == 2):
                loss = model(ids, mask, labels=labels).loss
            loss.backward()
            optimizer.step()
            loss.item()
        return time.perf_counter() - start

    print(json.dumps({"first_run": run(), "step_ms": 1e3 * run() / len(batches)}))
    return True


if __name__ == "__main__":
    workloads.run_main(main)
