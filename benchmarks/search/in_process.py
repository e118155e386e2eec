"""The product's sweep without Ray: its sampler, pruner and runs, one trial at a time."""

from autotune.search.dispatcher import Dispatcher
from autotune.search.jobs import Execution, Job
from autotune.search.placement import Placement
from autotune.search.plan import Plan
from autotune.search.study import Study
from autotune.store.study_folder import StudyFolder

ONE_AT_A_TIME = Placement(cpus=1, gpus=0, slots=1)


def sweep(plan: Plan, folder: StudyFolder) -> Study:
    study = Study(folder, plan)
    dispatcher = Dispatcher(study, ONE_AT_A_TIME)
    while job := dispatcher.next_job():
        execution, order = Execution(job), None
        while not dispatcher.idle:
            order = dispatcher.report(job, execution.advance(order))
    dispatcher.close()
    return study


def run(job: Job) -> None:
    execution = Execution(job)
    while not execution.advance().end:
        pass
