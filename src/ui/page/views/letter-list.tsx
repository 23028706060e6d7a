import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { GroupSummary } from "../../../index.ts";
import type { LetterPage, LetterView } from "../../protocol.ts";
import { clock, count, parkedKeys, plural } from "../format.ts";
import { Empty } from "../parts/basics.tsx";
import { useAnswer } from "../use-answer.ts";
import { choiceOf, useLetterActions } from "./letter-actions.tsx";
import { LetterDrawer } from "./letter-drawer.tsx";
import { LetterTable } from "./letter-table.tsx";

export type Filter = Partial<Record<"error" | "type" | "key" | "parked", string>>;

/** A list that is older, because it is slow to read, says so. */
const NOTABLE_AGE = 10_000;

interface ListProps {
  group: GroupSummary;
  filter: Filter;
  /** The last letter of each earlier page. */
  cursors: string[];
  readOnly: boolean;
  onTurn(cursors: string[]): void;
  refresh(): void;
}

export function LetterList({ group, filter, cursors, readOnly, onTurn, refresh }: ListProps): VNode {
  const [picked, setPicked] = useState<string[]>([]);
  const [opened, setOpened] = useState<LetterView | undefined>(undefined);
  const [round, setRound] = useState(0);
  const searching = Object.values(filter).some(Boolean);
  const hasTerms = Boolean(filter.error || filter.type || filter.key);

  const query = { group: group.name, ...filter, after: cursors.at(-1) };
  const { value: page, problem, at } = useAnswer<LetterPage>("letters", query, { round });
  const letters = page?.letters ?? [];
  const selected = picked.filter((id) => letters.some((letter) => letter.id === id));
  const current = letters.find(({ id }) => id === opened?.id);

  const reload = (): void => setRound((was) => was + 1);
  const { buttons, question, outcome } = useLetterActions(group.name, (isDone) => {
    if (isDone) {
      setPicked([]);
      setOpened(undefined);
    }
    reload();
    refresh();
  });
  const paged = page?.more || cursors.length > 0;
  const found = searching
    ? `${count(letters.length)} found${paged ? " on this page" : ""}`
    : plural(group.dead, "dead letter");

  const content = (): VNode => {
    if (problem) {
      return (
        <Empty icon="alert" tone="bad" title="Cannot list the dead letters">
          {problem}
        </Empty>
      );
    }
    if (!page) return <Empty icon="pulse" title={searching ? "Searching…" : "Loading…"} />;
    if (letters.length > 0) {
      return (
        <LetterTable
          letters={letters}
          now={Date.parse(group.at)}
          selected={readOnly ? undefined : selected}
          onSelect={setPicked}
          onOpen={setOpened}
        />
      );
    }
    if (cursors.length > 0) return <Empty icon="check" title="Nothing is left on this page" />;
    if (hasTerms) return <Empty icon="search" title="No dead letter matches" />;
    if (group.parked.keys > 0) {
      return (
        <Empty icon="pulse" tone="warn" title={`Still ${parkedKeys(group.parked)}`}>
          No letter is left to replay or drop. A key goes on when an instance of the group reads its replay or drop.
          {group.instances === 0 && " No instance is running."}
        </Empty>
      );
    }
    if (searching) return <Empty icon="check" tone="good" title="No key is parked" />;
    return (
      <Empty icon="check" tone="good" title="No dead letters">
        An event lands here when it runs out of attempts, fails for good, or cannot be read.
      </Empty>
    );
  };

  return (
    <>
      <section class="card">
        <header>
          <h2>
            {group.name}{" "}
            <span class="muted">{selected.length > 0 ? `${count(selected.length)} selected` : page && found}</span>
            {at !== undefined && Date.now() - at > NOTABLE_AGE && <span class="muted">as read at {clock(at)}</span>}
            {group.parked.keys > 0 && <span class="trouble bad">{parkedKeys(group.parked)}</span>}
          </h2>
          {!readOnly &&
            letters.length > 0 &&
            (selected.length > 0
              ? buttons(choiceOf(letters.filter(({ id }) => selected.includes(id))), "selected")
              : buttons({ query: filter, description: undefined }, searching ? "matches" : "all"))}
          {problem && (
            <button type="button" onClick={reload}>
              Try again
            </button>
          )}
        </header>
        {content()}
        {paged && (
          <footer>
            Page {cursors.length + 1}
            <span class="actions">
              <button type="button" disabled={cursors.length === 0} onClick={() => onTurn(cursors.slice(0, -1))}>
                Older
              </button>
              <button
                type="button"
                disabled={!page?.more}
                onClick={() => onTurn([...cursors, letters.at(-1)?.id ?? ""])}
              >
                Newer
              </button>
            </span>
          </footer>
        )}
      </section>
      {opened ? (
        <LetterDrawer
          group={group.name}
          listed={opened}
          isListed={current !== undefined}
          actions={!readOnly && buttons(choiceOf([current ?? opened]))}
          outcome={outcome}
          onClose={() => setOpened(undefined)}
        />
      ) : (
        outcome
      )}
      {question}
    </>
  );
}
