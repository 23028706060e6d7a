import type { VNode } from "preact";
import { useContext, useEffect, useState } from "preact/hooks";
import type { ParkedCounts } from "../../../index.ts";
import type { Counted, LetterView, Matches } from "../../protocol.ts";
import { call, explain, type Query, Refused } from "../client.ts";
import type { Tone } from "../condition.ts";
import { clock, parkedKeys, plural, sum } from "../format.ts";
import { Notice } from "../parts/basics.tsx";
import { Dialog } from "../parts/dialog.tsx";
import { Icon } from "../parts/icon.tsx";
import { Contact } from "../use-live.ts";

type Action = "replay" | "drop";

export interface Choice {
  query: Query;
  /** Such as "12 dead letters". Undefined for a search or for all, which have yet to be counted. */
  description: string | undefined;
  /** What the letters have parked, once they are counted. */
  parked?: ParkedCounts | undefined;
}

interface Order extends Choice {
  action: Action;
  description: string;
}

const WORDS = {
  replay: {
    verb: "Replay",
    doing: "Replaying",
    done: "Replayed",
    effect: "The group handles each again, with fresh attempts.",
    effectOnKey: "Each letter runs before the events behind it. If it fails again, its key stays parked.",
  },
  drop: {
    verb: "Drop",
    doing: "Dropping",
    done: "Dropped",
    effect: "A dropped event is deleted for good, unhandled.",
    effectOnKey: "A key then goes on without its dropped event.",
  },
};

export function choiceOf(letters: LetterView[]): Choice {
  const parked = {
    keys: letters.filter((letter) => letter.parked).length,
    events: sum(letters, ({ behind }) => behind),
  };
  return { query: { id: letters.map(({ id }) => id) }, description: plural(letters.length, "dead letter"), parked };
}

interface Outcome {
  tone: Tone;
  text: string;
  /** For a failure in an outage: what is still true once that is over. */
  afterwards?: string | undefined;
}

function outcomeOf({ action, query }: Order, { count, parked }: Counted): Outcome {
  const { done } = WORDS[action];
  const gone = Array.isArray(query.id) ? query.id.length - count : 0;
  if (count === 0)
    return { tone: "warn", text: `Nothing was ${done.toLowerCase()}. Someone else had replayed or dropped it all.` };
  const frees = parked.keys > 0 ? ` That frees ${parkedKeys(parked)}.` : "";
  const rest = gone > 0 ? ` Someone else had taken the other ${gone}.` : "";
  return { tone: gone > 0 ? "warn" : "good", text: `${done} ${plural(count, "dead letter")}.${frees}${rest}` };
}

function failureOf(what: string, error: unknown, mayBeHalfDone: boolean): Outcome {
  const failed = `The ${what} failed at ${clock(Date.now())}.`;
  if (error instanceof Refused && error.status < 500) return { tone: "bad", text: `${failed} ${explain(error)}` };
  const doubt = mayBeHalfDone ? " Some of it may have been done." : "";
  return {
    tone: "bad",
    text: `${failed}${doubt} The error then: ${explain(error)}`,
    afterwards: `${failed}${doubt} Contact is back, so you can try again.`,
  };
}

interface LetterActions {
  buttons(choice: Choice, suffix?: string): VNode;
  question: VNode | undefined;
  /** What came of the last action. */
  outcome: VNode;
}

export function useLetterActions(group: string, onEnded: (isDone: boolean) => void): LetterActions {
  const [question, setQuestion] = useState<Order | undefined>(undefined);
  const [outcome, setOutcome] = useState<Outcome | undefined>(undefined);
  const busy = outcome?.tone === "plain";
  const isInContact = useContext(Contact).problem === undefined;
  useEffect(() => {
    if (isInContact) setOutcome((was) => (was?.afterwards ? { tone: "warn", text: was.afterwards } : was));
  }, [isInContact]);

  const perform = async (order: Order): Promise<void> => {
    const { action, query, description } = order;
    setQuestion(undefined);
    setOutcome({ tone: "plain", text: `${WORDS[action].doing} ${description}…` });
    const result = await call<Counted>(action, { group, ...query }, { method: "POST" }).then(
      (counted) => outcomeOf(order, counted),
      (error: unknown) => failureOf(action, error, true),
    );
    setOutcome(result);
    onEnded(result.tone !== "bad");
  };

  const askAboutMatches = async (action: Action, filter: Query): Promise<void> => {
    const searching = Object.values(filter).some(Boolean);
    setOutcome({ tone: "plain", text: `Counting the ${searching ? "matches" : "dead letters"}…` });
    try {
      const { count, asOf, parked } = await call<Matches>("count", { group, ...filter }, {});
      const description = searching ? plural(count, "matching dead letter") : `all ${plural(count, "dead letter")}`;
      setOutcome(undefined);
      if (count === 0) onEnded(true);
      else setQuestion({ action, query: { ...filter, asOf }, description, parked });
    } catch (error) {
      setOutcome(failureOf("count", error, false));
    }
  };

  const order = (action: Action, { query, description, parked }: Choice): unknown => {
    if (description === undefined) return askAboutMatches(action, query);
    // Only a replay of letters that were picked one by one goes without a question.
    return (action === "replay" && query.id ? perform : setQuestion)({ action, query, description, parked });
  };

  const buttons = (choice: Choice, suffix = ""): VNode => (
    <span class="actions">
      <button type="button" class="danger" disabled={busy} onClick={() => order("drop", choice)}>
        <Icon name="trash" /> Drop {suffix}
      </button>
      <button type="button" class="primary" disabled={busy} onClick={() => order("replay", choice)}>
        <Icon name="replay" /> Replay {suffix}
      </button>
    </span>
  );

  const cancel = (): void => setQuestion(undefined);
  const news = (
    <div role="status" class="outcome">
      {outcome && (
        <Notice tone={outcome.tone} icon={busy ? "pulse" : outcome.tone === "good" ? "check" : "alert"}>
          {outcome.text}
        </Notice>
      )}
      {outcome && !busy && (
        <button type="button" class="quiet" aria-label="Dismiss" onClick={() => setOutcome(undefined)}>
          <Icon name="close" />
        </button>
      )}
    </div>
  );
  const dialog = question && (
    <Dialog
      kind="question"
      title={`${WORDS[question.action].verb} ${question.description}?`}
      onClose={cancel}
      actions={
        <>
          <button type="button" onClick={cancel}>
            Cancel
          </button>
          <button type="button" class={`primary ${question.action}`} onClick={() => perform(question)}>
            {WORDS[question.action].verb} from {group}
          </button>
        </>
      }
    >
      <p>{WORDS[question.action].effect}</p>
      {question.parked && question.parked.keys > 0 && (
        <p>
          <strong>This frees {parkedKeys(question.parked)}.</strong> {WORDS[question.action].effectOnKey}
        </p>
      )}
    </Dialog>
  );
  return { buttons, question: dialog, outcome: news };
}
