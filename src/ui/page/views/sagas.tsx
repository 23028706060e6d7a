import type { VNode } from "preact";
import type { SagaKeyView, ScheduleList } from "../../protocol.ts";
import { Card, Empty, Field, Heading, NoSuchGroup, Notice, Pill } from "../parts/basics.tsx";
import { Icon } from "../parts/icon.tsx";
import { SagaKey, Time } from "../parts/saga-key.tsx";
import { goTo } from "../route.ts";
import { useAnswer } from "../use-answer.ts";
import type { ViewProps } from "../use-live.ts";

/** A tick goes out well within this while an instance runs its schedule. */
const OVERDUE = 60_000;

function Problem({ text }: { text: string }): VNode {
  return (
    <Notice tone="bad" role="alert">
      {text}
    </Notice>
  );
}

function KeyDetails({ saga, name, now }: { saga: string; name: string; now: number }): VNode | null {
  const { value, problem } = useAnswer<SagaKeyView | null>("saga", { saga, key: name });
  if (problem) return <Problem text={problem} />;
  if (value === undefined) return null;
  return (
    <Card title="State and timers">
      {value ? (
        <SagaKey saga={value} now={now} />
      ) : (
        <Empty icon="search" title="No state or timer">
          This key has ended, or has not begun in this saga.
        </Empty>
      )}
    </Card>
  );
}

function Schedules({ now }: { now: number }): VNode | null {
  const { value, problem } = useAnswer<ScheduleList>("schedules", {});
  if (problem) return <Problem text={problem} />;
  if (!value) return null;
  return (
    <Card title="Schedules">
      {value.schedules.length === 0 ? (
        <Empty icon="pulse" title="No schedules" />
      ) : (
        <table class="stacks">
          <thead>
            <tr>
              <th>Schedule</th>
              <th>Cron</th>
              <th>Last tick</th>
              <th>Next tick</th>
            </tr>
          </thead>
          <tbody>
            {value.schedules.map(({ name, cron, timezone, last, next }) => (
              <tr key={name}>
                <td class="lead wraps">
                  {name} {now - Date.parse(next) > OVERDUE && <Pill tone="bad" label="Overdue" />}
                </td>
                <td class="wraps" data-label="Cron">
                  <code>{cron}</code>
                  <small>{timezone}</small>
                </td>
                <td data-label="Last tick">
                  {last ? <Time time={last} now={now} /> : <span class="muted">none</span>}
                </td>
                <td data-label="Next tick">
                  <Time time={next} now={now} />
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
    </Card>
  );
}

export function Sagas({ state, params: { saga, key } }: ViewProps): VNode {
  const isKnown = state.groups.some(({ name }) => name === saga);
  const submit = (event: Event): void => {
    event.preventDefault();
    const fields = Object.fromEntries(new FormData(event.currentTarget as HTMLFormElement)) as Record<string, string>;
    goTo("sagas", { ...fields, saga: fields.saga?.trim() });
  };
  return (
    <>
      <Heading title="Sagas and schedules" about="A key's state and timers, and each schedule's last and next tick." />
      <form class="toolbar" aria-label="Look up a key" onSubmit={submit}>
        <Field name="saga" label="Saga" applied={saga ?? ""} />
        <Field name="key" label="Exact key" applied={key ?? ""} />
        <button type="submit">
          <Icon name="search" /> Look up
        </button>
      </form>
      {saga && !isKnown && <NoSuchGroup name={saga} />}
      {saga && isKnown && key && <KeyDetails saga={saga} name={key} now={state.at} />}
      <Schedules now={state.at} />
    </>
  );
}
