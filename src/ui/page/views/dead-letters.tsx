import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { GroupSummary } from "../../../index.ts";
import { queryText } from "../client.ts";
import { count } from "../format.ts";
import { Field, Heading, NoGroups, NoSuchGroup } from "../parts/basics.tsx";
import { Icon } from "../parts/icon.tsx";
import { amendAddress, goTo } from "../route.ts";
import type { ViewProps } from "../use-live.ts";
import { type Filter, LetterList } from "./letter-list.tsx";

const FIELDS = { error: "Error contains", type: "Type or pattern", key: "Exact key" };

function Search({ group, filter, onRepeat }: { group: string; filter: Filter; onRepeat(): void }): VNode {
  const submit = (event: Event): void => {
    event.preventDefault();
    const fields = Object.fromEntries(new FormData(event.currentTarget as HTMLFormElement)) as Filter;
    const before = location.hash;
    goTo("dead", { group, ...fields, type: fields.type?.trim() });
    if (location.hash === before) onRepeat();
  };
  return (
    <form class="toolbar" aria-label="Search dead letters" onSubmit={submit}>
      {Object.entries(FIELDS).map(([name, label]) => (
        <Field key={name} name={name} label={label} applied={filter[name as keyof Filter] ?? ""} />
      ))}
      <label class="toggle">
        <input
          type="checkbox"
          name="parked"
          value="true"
          checked={filter.parked !== undefined}
          onChange={(event) => event.currentTarget.form?.requestSubmit()}
        />
        Parked keys only
      </label>
      <button type="submit">
        <Icon name="search" /> Search
      </button>
    </form>
  );
}

function mostDead(groups: GroupSummary[]): string | undefined {
  return groups.toSorted((a, b) => b.dead - a.dead)[0]?.name;
}

export function DeadLetters({ state, params, refresh }: ViewProps): VNode {
  const { groups, readOnly } = state;
  // Chosen once, so that the view does not move to another group when this one's letters are replayed.
  const [usual] = useState(() => mostDead(groups));
  const [repeats, setRepeats] = useState(0);
  const wanted = params.group ?? usual ?? groups[0]?.name;
  const group = groups.find(({ name }) => name === wanted);
  useEffect(() => {
    if (group && !params.group) amendAddress("dead", { ...params, group: group.name });
  }, [group?.name, params.group]);
  if (!group) return wanted ? <NoSuchGroup name={wanted} /> : <NoGroups />;
  const filter = { error: params.error, type: params.type, key: params.key, parked: params.parked };
  const cursors = new URLSearchParams(params.pages).getAll("after");
  const onTurn = (after: string[]): void => goTo("dead", { group: group.name, ...filter, pages: queryText({ after }) });
  return (
    <>
      <Heading
        title="Dead letters"
        about="Events that a group gave up on, oldest first. A replay reaches that group alone. A replay or a drop frees a parked key."
      >
        <select
          aria-label="Group"
          value={group.name}
          onChange={(event) => goTo("dead", { ...filter, group: event.currentTarget.value })}
        >
          {groups.map(({ name, dead }) => (
            <option key={name} value={name}>
              {name} ({count(dead)})
            </option>
          ))}
        </select>
      </Heading>
      <Search group={group.name} filter={filter} onRepeat={() => setRepeats(repeats + 1)} />
      <LetterList
        key={JSON.stringify([group.name, filter, repeats])}
        {...{ group, filter, cursors, readOnly, onTurn, refresh }}
      />
    </>
  );
}
