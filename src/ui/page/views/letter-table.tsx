import type { VNode } from "preact";
import type { LetterView } from "../../protocol.ts";
import { count, duration } from "../format.ts";
import { NumberCell, Pill } from "../parts/basics.tsx";
import { Key } from "../parts/event-details.tsx";

interface TableProps {
  letters: LetterView[];
  /** By the broker's clock. */
  now: number;
  /** Undefined where nothing can be done with a selection. */
  selected?: string[] | undefined;
  onSelect?(ids: string[]): void;
  onOpen(letter: LetterView): void;
}

export function LetterTable({ letters, now, selected, onSelect, onOpen }: TableProps): VNode {
  const checkbox = (label: string, ids: string[], among: string[]): VNode => {
    const checked = ids.every((id) => among.includes(id));
    const others = among.filter((id) => !ids.includes(id));
    const toggle = (): void => onSelect?.(checked ? others : [...others, ...ids]);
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
            <td class="lead wraps">
              <button type="button" class="bare name" onClick={() => onOpen(letter)}>
                {letter.event.type}
              </button>
            </td>
            <td class="lead wraps">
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
            <NumberCell label="Failed">{duration(now - Date.parse(letter.failedAt))} ago</NumberCell>
          </tr>
        ))}
      </tbody>
    </table>
  );
}
