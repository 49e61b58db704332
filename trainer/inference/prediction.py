"""Has a model answer any number of rows, and logs each batch's answers before it reads the next."""

from collections.abc import Callable
from itertools import islice

from trainer.chat.parser import ResponseParser
from trainer.datasets.answer_log import AnswerLog, LoggedAnswer
from trainer.datasets.prompts import PromptReader
from trainer.distributed import ranks
from trainer.errors import BadInput
from trainer.inference.answering import Answerer
from trainer.inference.scoring.budget import TokenBudget
from trainer.inference.scoring.generation import generate_answers
from trainer.spec.generation import SAMPLER_ROWS
from trainer.tokenize.prompts import PromptEncoder
from trainer.tokenize.questions import Question


def answer_rows(
    answerer: Answerer,
    parser: ResponseParser,
    reader: PromptReader,
    encoder: PromptEncoder,
    budget: TokenBudget,
    log: AnswerLog,
    progress: Callable[[int], None],
) -> None:
    """Answers the rows that the log lacks. `progress` is told how many of all rows are answered."""
    for batch in encoder.batches(islice(reader, log.count, None), SAMPLER_ROWS * ranks.world_size()):
        reader.require_unchanged()
        if batch.problems:  # such as an image that has gone since the rows were checked
            raise BadInput(*batch.problems)
        answerer.image_encoder, questions = batch.image_encoder, batch.questions
        outputs = generate_answers(
            answerer, parser, questions, budget, progress=lambda done: progress(log.count + done)
        )
        log.extend([_parsed(parser, *each) for each in zip(questions, outputs, strict=True)])


def _parsed(parser: ResponseParser, question: Question, ids: list[int]) -> LoggedAnswer:
    stopped = ids[-1] in parser.stop_ids
    answer = parser.parse(question.prompt_ids, ids[:-1] if stopped else ids, stopped, question.tools)
    return LoggedAnswer(answer.text, answer.cut_off)
