"""torchvision and timm, which need torch 2.14.1: `make test-vision`."""

import timm
import torch
import torchvision
from helpers import U, assert_same, data

from torch_unimem import audit


def boxes():
    corners = data(50, 2).abs() * 8
    return torch.cat([corners, corners + 1 + data(50, 2, seed=1).abs() * 6], dim=1)


def test_nms():
    with audit(forbid_copies=True):
        kept = torchvision.ops.nms(boxes().to(U), data(50).to(U), 0.3)
    assert 1 < len(kept) < 50
    assert_same(kept, torchvision.ops.nms(boxes(), data(50), 0.3))


def test_roi_align_forward_and_backward():
    def pooled(device):
        features = data(1, 3, 24, 24).to(device).requires_grad_()
        result = torchvision.ops.roi_align(features, [boxes().to(device)], 4)
        return result, *torch.autograd.grad(result.square().sum(), features)

    for ours, theirs in zip(pooled(U), pooled("cpu"), strict=True):
        assert_same(ours, theirs)


def test_a_detection_model_over_a_pretrained_backbone_detects_and_trains():
    def outcome(device):
        torch.manual_seed(0)
        resnet = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, num_classes=0, global_pool=""
        )
        resnet.out_channels = 512
        detection = torchvision.models.detection
        anchors = detection.rpn.AnchorGenerator(((16, 32),), ((0.5, 1.0),))
        model = detection.FasterRCNN(resnet, 3, min_size=96, rpn_anchor_generator=anchors).to(
            device
        )
        images = [data(3, 96, 96).sigmoid().to(device)]
        (found,) = model.eval()(images)
        target = {"boxes": (boxes()[:3] * 3).to(device), "labels": torch.ones(3).long().to(device)}
        loss = sum(model.train()(images, [target]).values())
        loss.backward()
        return found["boxes"], found["scores"], loss, resnet.conv1.weight.grad

    for ours, theirs in zip(outcome(U), outcome("cpu"), strict=True):
        assert theirs.numel() > 0
        assert_same(ours, theirs)


def test_under_autocast_its_ops_compute_in_float32():
    def outcome(device):
        narrow, image = boxes().bfloat16().to(device), data(1, 2, 32, 32).bfloat16().to(device)
        with torch.autocast(device, torch.bfloat16):
            kept = torchvision.ops.nms(narrow, narrow[:, 0], 0.5)
            return kept, torchvision.ops.roi_align(image, [narrow], 2)

    for ours, theirs in zip(outcome(U), outcome("cpu"), strict=True):
        assert_same(ours, theirs)
