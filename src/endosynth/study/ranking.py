"""Ranking the studies of several generators on the same data."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from endosynth.data.dataset import DataSummary
from endosynth.generators.registry import describe_generator
from endosynth.io.records import FORMAT_VERSION, write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.migration.plans import migrate_ranking
from endosynth.report.ranking_page import render_ranking_page, write_ranking_pages
from endosynth.report.result import Result
from endosynth.report.text.formatting import format_estimate
from endosynth.stats.estimate import Estimate
from endosynth.stats.jackknife import Verdict
from endosynth.study.planning.plan import format_plans
from endosynth.study.stages import StudyResult

# "validation": the validation score of the model trained with each generator's images.
# "plan": the plan's order. Under cross-validation every frame is a test frame in some fold, so no score may be used.
# "kid": the audit's KID, if no downstream model was trained.
type RankingCriterion = Literal["validation", "plan", "kid"]


class Ranking(Result):
    """`arms` and `verdict` are the best generator's. No downstream test score is used to choose that generator.

    The audit's KID, which is measured against the test split, is used only if `ranked_by` is "kid".
    """

    format_version: int = FORMAT_VERSION
    ranked_by: RankingCriterion
    best: str
    verdict: Verdict
    arms: dict[str, dict[str, Estimate]]
    validation: dict[str, float]  # the treatment arm's validation score, by generator
    data: DataSummary
    generators: dict[str, StudyResult]  # by directory name, best first

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_ranking(content)

    def __str__(self) -> str:
        lines = [f"{rank}. {name}: {self._summarize_study(name)}" for rank, name in enumerate(self.generators, 1)]
        return "\n".join(lines)

    def _summarize_study(self, name: str) -> str:
        study = self.generators[name]
        parts = []
        if study.gain:
            gain = format_estimate(study.gain, "+z.1f", scale=100)
            parts.append(f"{study.verdict}, {study.metric} {gain} points")
        if study.audit.realism:
            parts.append(f"KID {study.audit.realism.scores['kid'].value:.1f}")
        parts.append(f"{study.audit.verdicts['copy']} copies")
        return "; ".join(parts)

    def _render_page(self) -> str:
        return render_ranking_page(self.model_dump())


def rank_studies(studies: Mapping[str, StudyResult], run_directory: RunDirectory) -> Ranking:
    """Write the run's `results.json` and report pages. Generators that copied a real frame are ranked last."""
    validation_scores = {
        name: study.validation_scores[study.treatment_arm] for name, study in studies.items() if study.gain
    }
    criterion: RankingCriterion = "validation"
    if not validation_scores:
        criterion = "kid"
    elif any(study.settings.is_cross_validation for study in studies.values()):
        criterion = "plan"

    def get_sort_key(name: str) -> tuple[float, ...]:
        audit = studies[name].audit
        has_copies = not audit.passed
        if criterion == "plan":
            return has_copies, name not in validation_scores
        has_real_pixels = audit.with_real_pixels > 0
        if criterion == "validation":  # KID is measured on the test split, so it must not break ties
            return has_copies, -validation_scores.get(name, -math.inf), has_real_pixels
        kid = audit.realism.scores["kid"].value if audit.realism else math.inf
        return has_copies, has_real_pixels, kid

    ranked_names = sorted(studies, key=get_sort_key)
    best_study = studies[ranked_names[0]]
    ranking = Ranking(
        ranked_by=criterion,
        best=ranked_names[0],
        verdict=best_study.verdict,
        arms=best_study.arms,
        validation=validation_scores,
        data=best_study.data,
        generators={name: studies[name] for name in ranked_names},
    )
    study_directories = {name: run_directory.get_generator_run(name).root for name in ranked_names}
    methods = {name: describe_generator(study.plan.generator) for name, study in studies.items()}
    plan_text = format_plans([study.plan for study in studies.values()], shareable=True)
    write_ranking_pages(run_directory.root, ranking.model_dump(), study_directories, methods, plan_text)
    write_record(run_directory.results_file, ranking)
    return ranking
