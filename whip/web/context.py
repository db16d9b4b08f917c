"""The state that the app's requests share."""

from urllib.parse import urlencode

from whip.api.project import Project
from whip.api.run_queries import RunQueryService
from whip.web.jobs import JobRunner
from whip.web.review_session import ReviewSession


class AppContext:
    def __init__(self, project: Project, token: str) -> None:
        self.project = project
        self.token = token
        self.services = project._services
        """For reading only. Every change goes through `project`."""
        self.queries: RunQueryService = self.services.get_owner(RunQueryService.find_run)
        self.jobs = JobRunner(project.root)
        self.review = ReviewSession(project)

    def build_url(self, path: str, /, **parameters: object) -> str:
        """Return the URL of `path` with the token and those of `parameters` that are not empty."""
        query = {name: value for name, value in parameters.items() if value}
        return f"{path}?{urlencode(query | {'token': self.token})}"

    def close(self) -> None:
        self.jobs.stop_job()
        self.review.jobs.stop_job()
