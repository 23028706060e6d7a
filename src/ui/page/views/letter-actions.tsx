import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { ParkedCounts } from "../../../index.ts";
import type { Counted, LetterView, Matches } from "../../protocol.ts";
import { call, explain, type Query, Refused } from "../client.ts";
import type { Tone } from "../condition.ts";
import { parkedKeys, plural, sum } from "../format.ts";
import { Notice } from "../parts/basics.tsx";
import { Dialog } from "../parts/dialog.tsx";
import { Icon } from "../parts/icon.tsx";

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

interface LetterActions {
  buttons(choice: Choice, suffix?: string): VNode;
  /** The question that is being asked, and what came of the last action. */
  feedback: VNode;
}

export function useLetterActions(group: string, onChanged: () => void): LetterActions {
  const [question, setQuestion] = useState<Order | undefined>(undefined);
  const [outcome, setOutcome] = useState<{ tone: Tone; text: string } | undefined>(undefined);
  const busy = outcome?.tone === "plain";

  const perform = async ({ action, query, description }: Order): Promise<void> => {
    setQuestion(undefined);
    setOutcome({ tone: "plain", text: `${WORDS[action].doing} ${description}…` });
    try {
      const { count, parked } = await call<Counted>(action, { group, ...query }, { method: "POST" });
      const frees = parked.keys > 0 ? ` That frees ${parkedKeys(parked)}.` : "";
      setOutcome({ tone: "good", text: `${WORDS[action].done} ${plural(count, "dead letter")}.${frees}` });
    } catch (error) {
      const untouched = error instanceof Refused && error.status < 500;
      setOutcome({ tone: "bad", text: `${explain(error)}${untouched ? "" : " Some of it may have been done."}` });
    }
    onChanged();
  };

  const askAboutMatches = async (action: Action, filter: Query): Promise<void> => {
    const searching = Object.values(filter).some(Boolean);
    setOutcome({ tone: "plain", text: `Counting the ${searching ? "matches" : "dead letters"}…` });
    try {
      const { count, asOf, parked } = await call<Matches>("count", { group, ...filter }, {});
      const description = searching ? plural(count, "matching dead letter") : `all ${plural(count, "dead letter")}`;
      setOutcome(undefined);
      if (count === 0) onChanged();
      else setQuestion({ action, query: { ...filter, asOf }, description, parked });
    } catch (error) {
      setOutcome({ tone: "bad", text: explain(error) });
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
  const feedback = (
    <>
      <div role="status" class="outcome">
        {outcome && (
          <Notice tone={outcome.tone} icon={busy ? "pulse" : outcome.tone === "good" ? "check" : "alert"}>
            {outcome.text}
          </Notice>
        )}
      </div>
      {question && (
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
      )}
    </>
  );
  return { buttons, feedback };
}
