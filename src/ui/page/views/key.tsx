import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { KeyView, LetterView } from "../../protocol.ts";
import {
  hasKey,
  instanceLabel,
  STATE_LABELS,
  whatWaits,
  whereAbsent,
  whyInState,
  whySagasUnread,
} from "../../words.ts";
import type { Tone } from "../condition.ts";
import { clock, count, duration, plural } from "../format.ts";
import { Empty, GroupLink, Heading, Notice, Pill } from "../parts/basics.tsx";
import { Copy } from "../parts/copy.tsx";
import { Facts } from "../parts/event-details.tsx";
import { SagaKey } from "../parts/saga-key.tsx";
import { linkTo } from "../route.ts";
import { useAnswer } from "../use-answer.ts";
import type { ViewProps } from "../use-live.ts";
import { choiceOf, useLetterActions } from "./letter-actions.tsx";
import { LetterDrawer } from "./letter-drawer.tsx";
import { LetterTable } from "./letter-table.tsx";

const FORMATS = { plural, duration };

const TONES: Record<KeyView["state"], Tone> = {
  running: "good",
  retrying: "warn",
  "waiting-for-version": "warn",
  held: "warn",
  parked: "bad",
  waiting: "plain",
  idle: "plain",
  unknown: "warn",
};

interface GroupProps {
  name: string;
  found: KeyView;
  readOnly: boolean;
  onChanged(): void;
}

/** It stays when the group has nothing more of the key's, to say what came of a replay. */
function InGroup({ name, found, readOnly, onChanged }: GroupProps): VNode {
  const { group, state, instance, letters, dead, saga } = found;
  const now = Date.parse(found.at);
  const [opened, setOpened] = useState<LetterView | undefined>(undefined);
  const { buttons, question, outcome } = useLetterActions(group, (isDone) => {
    if (isDone) setOpened(undefined);
    onChanged();
  });
  const current = letters.find(({ id }) => id === opened?.id);
  const facts = {
    Why: whyInState(found, FORMATS),
    Events: whatWaits(found, FORMATS),
    Instance: instance && instanceLabel(instance),
  };
  return (
    <>
      {hasKey(found) && (
        <section class="card" aria-label={group}>
          <header>
            <h2>
              <GroupLink name={group} />
            </h2>
            <Pill tone={found.stuck ? "warn" : TONES[state]} label={STATE_LABELS[state]} />
          </header>
          <div class="standing">
            <Facts facts={facts} />
          </div>
          {letters.length > 0 && <LetterTable letters={letters} now={now} onOpen={setOpened} />}
          {letters.length < dead && (
            <footer>
              <a href={linkTo("dead", { group, key: name })}>See all {count(dead)} dead letters</a>
            </footer>
          )}
          {saga && <SagaKey saga={saga} now={now} />}
        </section>
      )}
      {opened ? (
        <LetterDrawer
          group={group}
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

function Findings({ name, state, refresh }: { name: string } & Pick<ViewProps, "state" | "refresh">): VNode {
  const { readOnly, hasStore } = state;
  const [round, setRound] = useState(0);
  const { value: groups, problem, at } = useAnswer<KeyView[]>("key", { key: name }, { round });
  // An open drawer, and what it has to say, outlasts a failed reading.
  const [known, setKnown] = useState<KeyView[] | undefined>(undefined);
  if (groups && groups !== known) setKnown(groups);
  const shown = groups ?? known ?? [];
  const sagasUnread = whySagasUnread(shown);
  const onChanged = (): void => {
    setRound(round + 1);
    refresh();
  };
  return (
    <>
      <Heading title={name} about={`This key in every group${groups ? `, as read at ${clock(at)}` : ""}.`}>
        <Copy what="key" text={name} />
      </Heading>
      {problem && (
        <Notice tone="bad" role="alert">
          <strong>{known ? "What follows may be out of date." : "Cannot search."}</strong> {problem}
        </Notice>
      )}
      {sagasUnread && (
        <Notice tone="warn" role="status">
          {sagasUnread}
        </Notice>
      )}
      {!problem && !shown.some(hasKey) && (
        <section class="card">
          {groups ? (
            <Empty icon="search" title="Nothing was found of this key">
              The search is for the exact key. Events that have been handled, or are not due yet, do not show.
              {!hasStore && " Nor do saga states, since this dashboard has no store."}
            </Empty>
          ) : (
            <Empty icon="pulse" title="Searching…" />
          )}
        </section>
      )}
      {shown.map((found) => (
        <InGroup key={found.group} {...{ name, found, readOnly, onChanged }} />
      ))}
      {whereAbsent(shown.filter((found) => !hasKey(found))).map((text) => (
        <p key={text} class="muted absent">
          {text}
        </p>
      ))}
    </>
  );
}

export function KeySearch({ state, params: { key }, refresh }: ViewProps): VNode {
  if (key) return <Findings key={key} name={key} state={state} refresh={refresh} />;
  return (
    <section class="card">
      <Empty icon="search" title="Find a key">
        Type an exact key in the box above, to see where it stands in every group.
      </Empty>
    </section>
  );
}
