"""The `generators` command: the requirements and outputs of each registered generator."""

from textwrap import fill

from endosynth.generators.registry import GENERATOR_SPECS
from endosynth.generators.spec import Capabilities
from endosynth.report.result import Result

_LINE_WIDTH = 100


class GeneratorInfo(Capabilities):
    name: str
    summary: str
    citation: str
    presets: tuple[str, ...]  # in addition to the default settings

    def format_summary(self) -> str:
        return f"{self.summary}. From {self.citation}."

    def format_details(self) -> dict[str, str]:
        """Return the capabilities as text, by heading."""
        outputs = [f"{self.origin} images"]
        if "inpaint" in self.methods[1:]:
            outputs.append("or edited ones")
        outputs.append("with masks" if self.generates_masks else "without masks")
        return {
            "requires": ", ".join(self.required_inputs) or "images",
            "controls": ", ".join(self.controls) or "none",
            "outputs": ", ".join(outputs),
            "presets": ", ".join(f"{self.name}:{preset}" for preset in self.presets),
        }


class GeneratorListing(Result):
    generators: list[GeneratorInfo]

    def __str__(self) -> str:
        paragraphs = []
        for generator in self.generators:
            lines = [fill(f"{generator.name}: {generator.format_summary()}", _LINE_WIDTH, subsequent_indent="  ")]
            lines += [f"  {heading:<10}{text}" for heading, text in generator.format_details().items()]
            paragraphs.append("\n".join(lines))
        return "\n\n".join(paragraphs)

    def _render_page(self) -> str:
        table = [
            {"name": generator.name, "summary": generator.format_summary(), **generator.format_details()}
            for generator in self.generators
        ]
        return self._render_summary(f"{len(table)} generators.", table)


def list_generators() -> GeneratorListing:
    """List the registered generators and their capabilities."""
    generators = [
        GeneratorInfo(
            name=spec.name,
            summary=spec.summary,
            citation=spec.citation,
            presets=tuple(spec.presets),
            **dict(spec.capabilities),
        )
        for spec in GENERATOR_SPECS.values()
    ]
    return GeneratorListing(generators=generators)
