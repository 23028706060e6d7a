import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import type { GroupSummary } from "../../../index.ts";
import type { LetterPage, LetterView } from "../../protocol.ts";
import { count, duration, parkedKeys, plural } from "../format.ts";
import { Empty, NumberCell, Pill } from "../parts/basics.tsx";
import { Key } from "../parts/event-details.tsx";
import { useAnswer } from "../use-answer.ts";
import { choiceOf, useLetterActions } from "./letter-actions.tsx";
import { LetterDrawer } from "./letter-drawer.tsx";

export type Filter = Partial<Record<"error" | "type" | "key" | "parked", string>>;

/** A list with parked keys is read again at this age, since the events behind its letters change. */
const PARKED_REFRESH_TIME = 5000;

interface TableProps {
  letters: LetterView[];
  /** Undefined where nothing can be done with a selection. */
  selected: string[] | undefined;
  onSelect(ids: string[]): void;
  onOpen(letter: LetterView): void;
}

function LetterTable({ letters, selected, onSelect, onOpen }: TableProps): VNode {
  const checkbox = (label: string, ids: string[], among: string[]): VNode => {
    const checked = ids.every((id) => among.includes(id));
    const others = among.filter((id) => !ids.includes(id));
    const toggle = (): void => onSelect(checked ? others : [...others, ...ids]);
    return <input type="checkbox" aria-label={label} checked={checked} onChange={toggle} />;
  };
  const ids = letters.map(({ id }) => id);
  return (
    <table class="stacks letters">
      <thead>
        <tr>
          {selected && <th class="pick">{checkbox("Select this page", ids, selected)}</th>}
          <th class="type">Type</th>
          <th class="key">Key</th>
          <th>Error</th>
          <th class="number behind">Key state</th>
          <th class="number slim">Attempts</th>
          <th class="number slim">Failed</th>
        </tr>
      </thead>
      <tbody>
        {letters.map((letter) => (
          <tr key={letter.id} class={selected?.includes(letter.id) ? "opens selected" : "opens"}>
            {selected && <td class="pick">{checkbox(`Select letter ${letter.id}`, [letter.id], selected)}</td>}
            <td class="lead clips">
              <button type="button" class="bare name" onClick={() => onOpen(letter)}>
                {letter.event.type}
              </button>
            </td>
            <td class="lead clips">
              <Key value={letter.event.key} />
            </td>
            <td class="lead clips wide">
              {letter.reason !== "failed" && <span class="chip">{letter.reason}</span>} {letter.error.message}
            </td>
            <td class="number">
              {letter.parked ? (
                <Pill tone="bad" label={`Parked · ${count(letter.behind)} behind`} />
              ) : (
                <span class="muted">Not parked</span>
              )}
            </td>
            <NumberCell label="Attempts">{count(letter.attempts)}</NumberCell>
            <NumberCell label="Failed">{duration(Date.now() - Date.parse(letter.failedAt))} ago</NumberCell>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

interface ListProps {
  group: GroupSummary;
  filter: Filter;
  readOnly: boolean;
  refresh(): void;
}

export function LetterList({ group, filter, readOnly, refresh }: ListProps): VNode {
  const [cursors, setCursors] = useState<string[]>([]);
  const [picked, setPicked] = useState<string[]>([]);
  const [opened, setOpened] = useState<LetterView | undefined>(undefined);
  const [round, setRound] = useState(0);
  const searching = Object.values(filter).some(Boolean);
  const hasTerms = Boolean(filter.error || filter.type || filter.key);

  // The list follows the group's count, but not in a search, which may read every letter.
  const [followed, setFollowed] = useState(group.dead);
  const lastCount = useRef(group.dead);
  const known = hasTerms ? undefined : String(followed);
  const query = { group: group.name, ...filter, after: cursors.at(-1) };
  const { value: page, problem } = useAnswer<LetterPage>("letters", query, known, round);
  useEffect(() => {
    // New letters go last, so they cannot change a full page.
    if (page && (!page.more || group.dead < lastCount.current)) setFollowed(group.dead);
    lastCount.current = group.dead;
  }, [group.dead, page]);
  const letters = page?.letters ?? [];
  const selected = picked.filter((id) => letters.some((letter) => letter.id === id));

  const reload = (): void => setRound((was) => was + 1);
  const answeredAt = useRef(Infinity);
  useEffect(() => {
    answeredAt.current = page ? performance.now() : Infinity;
  }, [page]);
  useEffect(() => {
    if (hasTerms || group.parked.keys === 0 || performance.now() - answeredAt.current < PARKED_REFRESH_TIME) return;
    answeredAt.current = Infinity;
    reload();
  }, [group]);
  const { buttons, feedback } = useLetterActions(group.name, () => {
    setPicked([]);
    setOpened(undefined);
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
      {feedback}
      <section class="card">
        <header>
          <h2>
            {group.name}{" "}
            <span class="muted">{selected.length > 0 ? `${count(selected.length)} selected` : page && found}</span>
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
              <button type="button" disabled={cursors.length === 0} onClick={() => setCursors(cursors.slice(0, -1))}>
                Older
              </button>
              <button
                type="button"
                disabled={!page?.more}
                onClick={() => setCursors([...cursors, letters.at(-1)?.id ?? ""])}
              >
                Newer
              </button>
            </span>
          </footer>
        )}
      </section>
      {opened && (
        <LetterDrawer
          group={group.name}
          listed={opened}
          actions={!readOnly && buttons(choiceOf([letters.find(({ id }) => id === opened.id) ?? opened]))}
          onClose={() => setOpened(undefined)}
        />
      )}
    </>
  );
}
