import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import type { EventView } from "../../protocol.ts";
import type { Condition } from "../condition.ts";
import { clock, count, plural } from "../format.ts";
import { Empty, Field, Heading, Notice, Pill } from "../parts/basics.tsx";
import { Dialog } from "../parts/dialog.tsx";
import { EventDetails, Key } from "../parts/event-details.tsx";
import { Icon } from "../parts/icon.tsx";
import { goTo } from "../route.ts";
import type { ViewProps } from "../use-live.ts";
import { KEPT, type Tail, type TailedEvent, useTail } from "../use-tail.ts";

const PREVIEW_LENGTH = 200;

function conditionOfTail({ listening, problem }: Tail, paused: boolean, disconnected: boolean): Condition {
  if (paused) return { tone: "plain", label: "Paused" };
  if (problem || disconnected) return { tone: "bad", label: "Not listening" };
  return listening ? { tone: "good", label: "Listening" } : { tone: "plain", label: "Connecting" };
}

interface TableProps {
  events: TailedEvent[];
  /** Whether one of them is open. */
  isCovered: boolean;
  onOpen(event: EventView): void;
}

/** The rows hold still under the pointer or the focus, so that one can be opened. A finger does not hover, so its hold lasts. */
function EventTable({ events, isCovered, onOpen }: TableProps): VNode {
  const [holds, setHolds] = useState({ pointer: false, focus: false, touch: false });
  const hold = (by: keyof typeof holds, isOn: boolean): void =>
    setHolds((was) => (was[by] === isOn ? was : { ...was, [by]: isOn }));
  const isHeld = isCovered || Object.values(holds).some(Boolean);
  const shown = useRef(events);
  if (!isHeld) shown.current = events;
  const onPointer = ({ pointerType }: PointerEvent): void => hold(pointerType === "mouse" ? "pointer" : "touch", true);
  const goOn = (): void => {
    setHolds({ pointer: false, focus: false, touch: false });
    scrollTo(0, 0);
  };
  return (
    <>
      <table
        class="stacks events"
        onPointerDown={onPointer}
        onPointerMove={onPointer}
        onPointerLeave={() => hold("pointer", false)}
        onFocusIn={({ target }) => hold("focus", (target as Element).matches(":focus-visible"))}
        onFocusOut={({ currentTarget, relatedTarget }) =>
          currentTarget.contains(relatedTarget as Node) || hold("focus", false)
        }
      >
        <thead>
          <tr>
            <th class="slim">Time</th>
            <th class="type">Type</th>
            <th class="key">Key</th>
            <th>Data {isHeld && <span class="hint">Held still while you are on the list</span>}</th>
          </tr>
        </thead>
        <tbody>
          {shown.current.map(({ serial, event }) => (
            <tr key={serial} class="opens">
              <td class="lead muted">{clock(event.time)}</td>
              <td class="lead wraps">
                <button type="button" class="bare name" onClick={() => onOpen(event)}>
                  {event.type}
                </button>
              </td>
              <td class="lead wraps">
                <Key value={event.key} />
              </td>
              <td class="lead clips wide muted">
                <code>{event.data.text.slice(0, PREVIEW_LENGTH)}</code>
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      {holds.touch && shown.current[0] !== events[0] && (
        <button type="button" class="primary newer" onClick={goOn}>
          Show newer events
        </button>
      )}
    </>
  );
}

interface EventsProps {
  pattern: string;
  disconnected: boolean;
  paused: boolean;
  onPause(paused: boolean): void;
}

function Events({ pattern, disconnected, paused, onPause }: EventsProps): VNode {
  const [opened, setOpened] = useState<EventView | undefined>(undefined);
  const [tail, clear] = useTail(pattern, paused);
  const notes = [
    plural(tail.seen, "event"),
    tail.skipped > 0 && `${count(tail.skipped)} came too fast to show`,
    tail.events.length === KEPT && `showing the last ${KEPT}`,
  ];
  return (
    <>
      {tail.problem && (
        <Notice tone="bad" role="alert">
          {tail.problem}
        </Notice>
      )}
      {tail.gapEndedAt && (
        <Notice tone="warn" role="status">
          The tail was cut off until {clock(tail.gapEndedAt)}, and has missed what was published meanwhile. Groups have
          not.
        </Notice>
      )}
      <section class="card">
        <header>
          <h2>
            <Pill {...conditionOfTail(tail, paused, disconnected)} />{" "}
            <span class="muted">{notes.filter(Boolean).join(" · ")}</span>
          </h2>
          <span class="actions">
            <button type="button" onClick={clear}>
              Clear
            </button>
            <button type="button" onClick={() => onPause(!paused)}>
              <Icon name={paused ? "play" : "pause"} /> {paused ? "Resume" : "Pause"}
            </button>
          </span>
        </header>
        {tail.events.length > 0 ? (
          <EventTable events={tail.events} isCovered={opened !== undefined} onOpen={setOpened} />
        ) : (
          <Empty icon="pulse" title={tail.listening && !disconnected ? "Waiting for events" : "No events"}>
            What is published while the tail listens appears here. Retries, replays and sends to one group do not.
          </Empty>
        )}
      </section>
      {opened && (
        <Dialog kind="drawer" title={opened.type} onClose={() => setOpened(undefined)}>
          <EventDetails event={opened} />
        </Dialog>
      )}
    </>
  );
}

export function LiveTail({ params: { pattern = "*" }, disconnected }: ViewProps): VNode {
  const [paused, setPaused] = useState(false);
  const submit = (event: Event): void => {
    event.preventDefault();
    setPaused(false);
    goTo("tail", { pattern: String(new FormData(event.currentTarget as HTMLFormElement).get("pattern")).trim() });
  };
  return (
    <>
      <Heading title="Live tail" about="Events as they are published, newest first. It takes nothing from any group." />
      <form class="toolbar" aria-label="Choose events" onSubmit={submit}>
        <Field name="pattern" label="Type or pattern, such as ticket.*" applied={pattern === "*" ? "" : pattern} />
        <button type="submit">
          <Icon name="search" /> Filter
        </button>
      </form>
      <Events key={pattern} pattern={pattern} disconnected={disconnected} paused={paused} onPause={setPaused} />
    </>
  );
}
