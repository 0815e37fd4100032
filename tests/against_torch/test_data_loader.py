import numpy as np
import torch

import anydiff as ad


def test_fit_on_a_data_loader_of_dicts_follows_pytorch(sd):
    points = torch.randn(23, 3, generator=torch.Generator().manual_seed(0))
    loader = torch.utils.data.DataLoader([{"x": x, "labels": int(x.argmax())} for x in points], batch_size=5)
    w = torch.zeros(3, 3, requires_grad=True)
    optimizer = torch.optim.Adam([w], 0.1)
    for batch in [*loader, *loader]:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(batch["x"] @ w, batch["labels"]).backward()
        optimizer.step()

    logits = sd.placeholder("x", ("batch", 3)) @ sd.var("w", shape=(3, 3))
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(logits, sd.placeholder("labels", ("batch",), "int64")))
    history = sd.fit(loader, ad.Adam(0.1), epochs=2, validation=loader)
    np.testing.assert_allclose(sd["w"].value, w.detach(), atol=1e-5)
    loss = torch.nn.functional.cross_entropy(points @ w, points.argmax(1))
    np.testing.assert_allclose(history.validation_loss[-1], loss.item(), rtol=1e-5)
    assert sd.evaluate(loader, logits).accuracy == ((points @ w).argmax(1) == points.argmax(1)).double().mean().item()
