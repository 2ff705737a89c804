"""In the style of the MNIST and ImageNet examples: workers, DataParallel, a best model kept."""

import json

import torch
from torch import nn


def main():
    torch.manual_seed(1)
    torch.set_num_threads(1)  # The thread that pins memory does this anyway.
    images, labels = torch.rand(16, 1, 8, 8) * 255, torch.randint(3, (16,))
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(images, labels), 8, True, num_workers=1, pin_memory=True
    )
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Dropout(0.25), nn.Flatten(), nn.Linear(36, 3))
    model, criterion = nn.DataParallel(model).cuda(), nn.CrossEntropyLoss().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    schedule, losses, best = torch.optim.lr_scheduler.StepLR(optimizer, 1), [], None
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            loss = criterion(model(x.cuda().div_(255)), y.to(torch.device("cuda")))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        schedule.step()
        best = best or {name: value.clone().cpu() for name, value in model.state_dict().items()}
    model.load_state_dict(best)
    with torch.no_grad():
        top = model.eval()(images.cuda() / 255).topk(2).indices
    print(json.dumps([losses, top.cpu().numpy().tolist(), top.device.type]))


if __name__ == "__main__":
    main()
