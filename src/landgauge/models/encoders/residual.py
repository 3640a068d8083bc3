"""The decoder that learns fastest: it corrects an interpolation, in a few spectral components."""

from torch import Tensor, nn

from landgauge.models.encoders import layers

_SPECTRAL_RANK = 16


class ResidualDecoder(nn.Module):
    def __init__(self, encoder_width: int, width: int, patch: int, bands: int) -> None:
        super().__init__()
        rank = min(_SPECTRAL_RANK, bands)
        self.projection = nn.Linear(encoder_width, width)
        self.mask_token = layers.learned_tokens(width)
        # Told the guess, the decoder can subtract it, which leaves the encoder to describe the ground itself.
        self.guess = nn.Sequential(nn.Linear(bands, rank, bias=False), nn.Flatten(2), nn.Linear(patch**2 * rank, width))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GELU(), nn.Conv2d(width, width, 1))
            for _ in range(2)
        )
        self.components = nn.Linear(width, patch**2 * rank)
        self.spectra = nn.Linear(rank, bands, bias=False)
        nn.init.zeros_(self.components.weight)
        nn.init.zeros_(self.components.bias)

    def forward(self, tokens: Tensor, visible: Tensor, guess: Tensor, shape: tuple[int, int]) -> Tensor:
        """From the class token and the `visible` patches' tokens, (batch, patch, pixel, component).

        `spectra` turns these into what to add to the guess.
        """
        tokens = self.projection(tokens)
        gaps = (self.mask_token + tokens[:, :1]).expand(-1, guess.shape[1], -1)
        grid = (layers.put(gaps, visible, tokens[:, 1:]) + self.guess(guess)).unflatten(1, shape).permute(0, 3, 1, 2)
        for block in self.blocks:
            grid = grid + block(grid)
        return self.components(grid.permute(0, 2, 3, 1).flatten(1, 2)).unflatten(-1, (guess.shape[2], -1))
