"""Modules as people write them. Each has `example(batch, steps)`, and `options` for `from_torch`.

The benchmarks widen some of them `k` times.
"""

# ruff: noqa: RUF012
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Case(nn.Module):
    """`runs` is the best way in which it can: "stream", "once" for one graph, or "fallback".

    `frozen` lists the values of `dynamo` at which PyTorch's exporter cannot keep its length free.
    """

    options, runs, frozen = {"time_axis": 1}, "once", ()

    def example(self, batch, steps):
        return (torch.randn(batch, steps, 5),)


class OneStep(Case):
    options, runs = {"state": {"h": 1}}, "stream"

    def example(self, batch, steps):
        return torch.randn(batch, 5), torch.randn(batch, 12)


def lengths_for(batch, steps):
    return (torch.arange(batch) * 3 % steps).sub(steps).neg().roll(1)


class LastStepForecaster(Case):
    def __init__(self, k=1):
        super().__init__()
        self.k = k
        self.lstm, self.fc = nn.LSTM(5, 13 * k, 2, batch_first=True, dropout=0.2), nn.Linear(13 * k, 3)

    def forward(self, x):
        h0 = torch.zeros(2, x.size(0), 13 * self.k).to(x.device)
        out, _ = self.lstm(x, (h0.detach(), torch.zeros_like(h0)))
        return self.fc(out[:, -1, :])


class FinalStatesOfBothWays(Case):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 9, 2, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.BatchNorm1d(18), nn.Linear(18, 7), nn.GELU(), nn.Dropout(0.5), nn.Linear(7, 2))

    def forward(self, x):
        self.gru.flatten_parameters()
        _, h = self.gru(x)
        return F.log_softmax(self.head(torch.cat([h[-2], h[-1]], dim=1)), dim=1)


class NormedTagger(Case):
    runs, frozen = "stream", [True]

    def __init__(self):
        super().__init__()
        self.before = nn.Sequential(nn.Linear(5, 11), nn.SiLU())
        self.rnn, self.act, self.norm = (
            nn.RNN(11, 11, nonlinearity="relu", batch_first=True),
            nn.PReLU(),
            nn.LayerNorm(11),
        )

    def forward(self, x):
        x = self.before(x)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.norm(x + self.act(self.rnn(x)[0] - 0.2))


class ActivityRecogniser(Case):
    options, frozen = {"time_axis": 2}, [True]

    def __init__(self, k=1):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv1d(5, 8 * k, 5, padding=2), nn.BatchNorm1d(8 * k), nn.ReLU(inplace=True), nn.MaxPool1d(2)),
            *(nn.Conv1d(8 * k, 10 * k, 3, padding="same"), nn.PReLU(10 * k), nn.AvgPool1d(2)),
        )
        self.lstm, self.fc = nn.LSTM(10 * k, 7 * k, batch_first=True), nn.Linear(7 * k, 4)

    def example(self, batch, steps):
        return (torch.randn(batch, 5, steps),)

    def forward(self, x):
        _, (h, _) = self.lstm(self.features(x).permute(0, 2, 1))
        return self.fc(h.squeeze(0))


class CausalConvolutions(Case):
    runs = "stream"

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 5, 3, dilation=2**k, padding=2 ** (k + 1)))
            for k in range(3)
        )
        self.gru = nn.GRU(5, 6, batch_first=True)

    def forward(self, x):
        x = x.transpose(1, 2)
        for conv in self.convs:
            x = x + torch.tanh(conv(x)[:, :, : -conv.padding[0]].contiguous())
        return self.gru(x.transpose(1, 2))[0]


class SpectrogramCrnn(Case):
    options = {"time_axis": 3}

    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ELU(), nn.MaxPool2d((2, 1)))
        self.gru, self.fc = nn.GRU(20, 6, batch_first=True, bidirectional=True), nn.Linear(12, 3)

    def example(self, batch, steps):
        return (torch.randn(batch, 1, 10, steps),)

    def forward(self, x):
        x = self.cnn(x)
        b, c, f, t = x.shape
        frames = torch.sigmoid(self.fc(self.gru(x.view(b, c * f, t).transpose(1, 2))[0]))
        return frames, (frames**2).sum(1) / frames.sum(1)


class MaskEstimator(Case):
    runs = "stream"

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(5))
        self.lstm, self.out = nn.LSTM(5, 14, batch_first=True, proj_size=0), nn.Linear(14, 5)

    def forward(self, spectrum):
        features = torch.log10(spectrum.pow(2).clamp(min=1e-6)) - self.mean
        y = self.lstm(features)[0]
        return spectrum * torch.sigmoid(self.out(y.reshape(-1, 14))).view_as(spectrum)


class LanguageModel(Case):
    options, runs, frozen = {"time_axis": {"tokens": 0}, "state": {"h": 1}}, "stream", [True]

    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.decode = nn.Embedding(17, 8), nn.GRU(8, 8, 2), nn.Linear(8, 17)
        self.decode.weight = self.embed.weight

    def example(self, batch, steps):
        return torch.randint(17, (steps, batch)), torch.randn(2, batch, 8)

    def forward(self, tokens, h):
        y, h = self.gru(self.embed(tokens) * math.sqrt(8), h)
        return self.decode(y), h


class MaskedAttention(Case):
    def __init__(self, k=1):
        super().__init__()
        self.embed, self.score = nn.Embedding(17, 6 * k, padding_idx=0), nn.Linear(14 * k, 1)
        self.lstm, self.fc = nn.LSTM(6 * k, 7 * k, batch_first=True, bidirectional=True), nn.Linear(14 * k, 2)

    def example(self, batch, steps):
        return (torch.randint(1, 17, (batch, steps)) * (torch.arange(steps) < lengths_for(batch, steps)[:, None]),)

    def forward(self, tokens):
        y = self.lstm(self.embed(tokens))[0]
        shares = F.softmax(self.score(torch.tanh(y)).squeeze(-1).masked_fill(tokens == 0, -1e9), dim=1)
        return self.fc(torch.bmm(shares.unsqueeze(1), y).squeeze(1))


class WithLengths(Case):
    options = {"time_axis": {"x": 1}}

    def example(self, batch, steps):
        return torch.randn(batch, steps, 5), lengths_for(batch, steps)


class PackedClassifier(WithLengths):
    def __init__(self, k=1):
        super().__init__()
        self.lstm, self.fc = nn.LSTM(5, 7 * k, 2, batch_first=True, bidirectional=True), nn.Linear(14 * k, 3)

    def forward(self, x, lengths):
        _, (h, _) = self.lstm(pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
        return self.fc(torch.cat((h[-2, :, :], h[-1, :, :]), dim=1))


class PackedTagger(WithLengths):
    def __init__(self):
        super().__init__()
        self.gru, self.fc = nn.GRU(5, 7, batch_first=True, bidirectional=True), nn.Linear(14, 3)

    def forward(self, x, lengths):
        packed, _ = self.gru(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return self.fc(pad_packed_sequence(packed, batch_first=True, total_length=x.size(1))[0])


class LastOfEachRow(WithLengths):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 7, batch_first=True)

    def forward(self, x, lengths):
        y = self.gru(x)[0]
        gathered = y.gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, 1, y.size(2))).squeeze(1)
        return y[torch.arange(y.size(0)), lengths - 1] + gathered


class MeanAndMaxOfLiveSteps(WithLengths):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 7, batch_first=True)

    def forward(self, x, lengths):
        y, live = self.lstm(x)[0], (torch.arange(x.shape[1])[None, :] < lengths[:, None]).unsqueeze(-1)
        return torch.cat([(y * live.float()).sum(1) / lengths[:, None], y.masked_fill(~live, -math.inf).max(1)[0]], -1)


class StaticCovariates(Case):
    options, runs = {"time_axis": {"x": 1}}, "stream"

    def __init__(self, k=1):
        super().__init__()
        self.item, self.start, self.gru = nn.Embedding(9, 3), nn.Linear(4, 8 * k), nn.GRU(12, 8 * k, batch_first=True)
        self.mu, self.sigma = nn.Linear(8 * k, 1), nn.Linear(8 * k, 1)

    def example(self, batch, steps):
        return torch.randn(batch, steps, 5), torch.randn(batch, 4), torch.randint(9, (batch,))

    def forward(self, x, static, item):
        context = torch.cat([static, self.item(item)], 1).unsqueeze(1).repeat(1, x.size(1), 1)
        y = self.gru(torch.cat([x, context], 2), torch.tanh(self.start(static))[None])[0]
        return self.mu(y), F.softplus(self.sigma(y))


class DecoderWithFeedback(Case):
    def __init__(self, k=1):
        super().__init__()
        self.encoder, self.decoder, self.out = (
            nn.LSTM(5, 9 * k, batch_first=True),
            nn.LSTM(1, 9 * k, batch_first=True),
            nn.Linear(9 * k, 1),
        )

    def forward(self, x):
        _, hidden = self.encoder(x)
        y, outputs = x[:, -1:, :1], torch.zeros(x.size(0), 4, 1)
        for t in range(4):
            y, hidden = self.decoder(y, hidden)
            y = self.out(y)
            outputs[:, t] = y[:, 0]
        return outputs


class GreedyDecoder(Case):
    def __init__(self, k=1):
        super().__init__()
        self.embed, self.encoder = nn.Embedding(11, 6 * k), nn.GRU(5, 8 * k, batch_first=True)
        self.cell, self.out = nn.GRUCell(14 * k, 8 * k), nn.Linear(8 * k, 11)

    def forward(self, x):
        memory, h = self.encoder(x)
        h, token, scores = h[0], torch.ones(x.size(0), dtype=torch.long), []
        for _ in range(3):
            shares = torch.softmax(torch.einsum("btd,bd->bt", memory, h), -1)
            h = self.cell(torch.cat([self.embed(token), (shares[..., None] * memory).sum(1)], -1), h)
            scores.append(self.out(h))
            token = scores[-1].argmax(-1)
        return torch.stack(scores, 1)


class Autoencoder(Case):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.LSTM(5, 4, batch_first=True), nn.LSTM(4, 5, batch_first=True)

    def forward(self, x):
        code = self.encoder(x)[1][0][-1]
        again = self.decoder(code.unsqueeze(1).expand(-1, x.shape[1], -1))[0]
        return (again - x).abs().mean(dim=(1, 2))


class InstanceNormalised(Case):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(5, 8, batch_first=True), nn.Linear(8, 15)

    def forward(self, x):
        mean, std = x.mean(1, keepdim=True), torch.sqrt(x.var(1, keepdim=True, unbiased=False) + 1e-5)
        return self.head(self.gru((x - mean) / std)[0][:, -1]).view(-1, 3, 5) * std + mean


class Imputer(Case):
    runs = "stream"

    def __init__(self):
        super().__init__()
        self.fill, self.gru = nn.Parameter(torch.randn(5)), nn.GRU(10, 6, batch_first=True)

    def example(self, batch, steps):
        return (torch.randn(batch, steps, 5).log(),)

    def forward(self, x):
        missing = torch.isnan(x)
        return self.gru(torch.cat([torch.where(missing, self.fill, x), missing.float()], -1))[0]


class SelfAttention(Case):
    runs, frozen = "fallback", [False, True]

    def __init__(self, k=1):
        super().__init__()
        self.lstm, self.attention = (
            nn.LSTM(5, 8 * k, batch_first=True),
            nn.MultiheadAttention(8 * k, 2, batch_first=True),
        )

    def forward(self, x):
        y = self.lstm(x)[0]
        return (y + self.attention(y, y, y)[0]).mean(1)


class AmpModel(Case):
    runs = "stream"

    def __init__(self):
        super().__init__()
        self.rec, self.lin = nn.LSTM(5, 12, batch_first=True), nn.Linear(12, 1)
        self.lin.register_forward_hook(lambda module, inputs, y: 0.5 * y)

    def forward(self, x):
        y = self.lin(self.rec(x)[0])
        y += x[:, :, 0:1]
        return y


class PolicyWithResets(OneStep):
    options = {"state": {"h": 2, "c": 3}}

    def __init__(self, k=1):
        super().__init__()
        self.k = k
        self.body, self.cell = nn.Sequential(nn.Linear(5, 9 * k), nn.Tanh()), nn.LSTMCell(9 * k, 12 * k)
        self.actor, self.critic = nn.Linear(12 * k, 3), nn.Linear(12 * k, 1)

    def example(self, batch, steps):
        return (
            torch.randn(batch, 5),
            torch.rand(batch) < 0.3,
            torch.randn(batch, 12 * self.k),
            torch.randn(batch, 12 * self.k),
        )

    def forward(self, obs, done, h, c):
        h, c = (torch.where(done[:, None], torch.zeros_like(part), part) for part in (h, c))
        h, c = self.cell(self.body(obs.clamp(-5, 5)), (h, c))
        return self.actor(h).argmax(-1), self.critic(h).squeeze(-1), h, c


class LocomotionPolicy(OneStep):
    def __init__(self):
        super().__init__()
        self.memory, self.actor = nn.GRU(5, 12, 2), nn.Sequential(nn.Linear(12, 8), nn.ELU(), nn.Linear(8, 3))

    def example(self, batch, steps):
        return torch.randn(batch, 5), torch.randn(2, batch, 12)

    def forward(self, obs, h):
        y, h = self.memory(obs.unsqueeze(0), h)
        return self.actor(y.squeeze(0)), h


class LayerNormLstm(OneStep):
    options = {"state": {"h": 1, "c": 2}}

    def __init__(self, k=1):
        super().__init__()
        self.k = k
        self.ih, self.hh = nn.Linear(5, 48 * k), nn.Linear(12 * k, 48 * k, bias=False)
        self.norms = nn.ModuleList(nn.LayerNorm(size) for size in (48 * k, 48 * k, 12 * k))

    def example(self, batch, steps):
        return torch.randn(batch, 5), torch.randn(batch, 12 * self.k), torch.randn(batch, 12 * self.k)

    def forward(self, x, h, c):
        i, f, g, o = (self.norms[0](self.ih(x)) + self.norms[1](self.hh(h))).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * self.norms[2](c).tanh()
        return 2 * h, h, c


class MinGru(OneStep):
    def __init__(self):
        super().__init__()
        self.both, self.out = nn.Linear(5, 24), nn.Linear(12, 4)

    def forward(self, x, h):
        candidate, gate = self.both(x).chunk(2, dim=-1)
        h = torch.lerp(h, torch.where(candidate >= 0, candidate + 0.5, candidate.sigmoid()), gate.sigmoid())
        return self.out(h), h


class Lru(OneStep):
    def __init__(self):
        super().__init__()
        self.nu, self.theta = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(6))
        self.b, self.c, self.d = (
            nn.Linear(5, 12, bias=False),
            nn.Linear(12, 5, bias=False),
            nn.Parameter(torch.randn(5)),
        )

    def forward(self, x, h):
        size, angle = torch.exp(-torch.exp(self.nu)), torch.exp(self.theta)
        (re, im), (u, v) = h.split(6, -1), (self.b(x) * torch.sqrt(1 - size**2).repeat(2)).split(6, -1)
        cos, sin = size * torch.cos(angle), size * torch.sin(angle)
        h = torch.cat([cos * re - sin * im + u, sin * re + cos * im + v], -1)
        return self.c(h) + self.d * x, h


class Mamba(OneStep):
    options = {"state": {"window": 1, "h": 2}}

    def __init__(self, k=1):
        super().__init__()
        self.k = k
        self.inward, self.conv, self.select = (
            nn.Linear(5, 20 * k),
            nn.Conv1d(10 * k, 10 * k, 4, groups=10 * k),
            nn.Linear(10 * k, 8),
        )
        self.step, self.outward = nn.Linear(2, 10 * k), nn.Linear(10 * k, 5)
        self.a_log, self.d = nn.Parameter(torch.randn(10 * k, 3)), nn.Parameter(torch.ones(10 * k))

    def example(self, batch, steps):
        return torch.randn(batch, 5), torch.randn(batch, 10 * self.k, 4), torch.randn(batch, 10 * self.k, 3)

    def forward(self, u, window, h):
        x, z = self.inward(u).chunk(2, dim=-1)
        window = torch.roll(window, shifts=-1, dims=-1)
        window[:, :, -1] = x
        x = F.silu(torch.sum(window * self.conv.weight.squeeze(1), dim=-1) + self.conv.bias)
        dt, b, c = torch.split(self.select(x), [2, 3, 3], dim=-1)
        dt = F.softplus(self.step(dt))
        decay = torch.exp(torch.einsum("bd,dn->bdn", dt, -torch.exp(self.a_log.float())))
        h = h * decay + x[..., None] * torch.einsum("bd,bn->bdn", dt, b)
        return self.outward((torch.einsum("bdn,bn->bd", h, c) + self.d * x) * F.silu(z)), window, h


class ConvLstm(OneStep):
    options = {"state": {"h": 1, "c": 2}}

    def __init__(self, k=1):
        super().__init__()
        self.k, self.conv, self.out = k, nn.Conv2d(2 + 3 * k, 12 * k, 3, padding=1), nn.Conv2d(3 * k, 1, 1)

    def example(self, batch, steps):
        return tuple(torch.randn(batch, n, 4 + self.k, 5 + self.k) for n in (2, 3 * self.k, 3 * self.k))

    def forward(self, x, h, c):
        i, f, o, g = torch.split(self.conv(torch.cat([x, h], dim=1)), 3 * self.k, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return self.out(h), h, c


CASES = [
    kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, Case) and "forward" in vars(kind)
]
