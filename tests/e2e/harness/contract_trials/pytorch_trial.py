import torch

from undeterred import pytorch

METRIC = "validation_loss"
RESUME_TOLERANCE = 0


class Trial(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        line = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(line.weight)
        self.model = context.wrap_model(torch.nn.Sequential(torch.nn.Dropout(0.05), line))
        sgd = torch.optim.SGD(line.parameters(), context.get_hparam("rate"), momentum=0.5)
        self.optimizer = context.wrap_optimizer(sgd)
        x = torch.linspace(0.9, 1.1, 20)[:, None]
        self.data = torch.utils.data.TensorDataset(x, 2 * x)

    def build_training_data_loader(self):
        return pytorch.DataLoader(self.data, self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(self.data, self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = torch.nn.functional.mse_loss(self.model(batch[0]), batch[1])
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {METRIC: torch.nn.functional.mse_loss(self.model(batch[0]), batch[1])}
