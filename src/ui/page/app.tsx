import type { FunctionComponent, VNode } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { stuckCountOf } from "./condition.ts";
import { compact, sum, visible } from "./format.ts";
import { Empty, Field, Pill } from "./parts/basics.tsx";
import { ContactLost } from "./parts/contact-lost.tsx";
import { Icon } from "./parts/icon.tsx";
import { goTo, linkTo, type Route, useRoute, type View } from "./route.ts";
import { Contact, type Live, useLive, type ViewProps } from "./use-live.ts";
import { useTheme } from "./use-theme.ts";
import { DeadLetters } from "./views/dead-letters.tsx";
import { Group } from "./views/group.tsx";
import { KeySearch } from "./views/key.tsx";
import { Overview } from "./views/overview.tsx";
import { Routing } from "./views/routing.tsx";
import { Sagas } from "./views/sagas.tsx";
import { StuckKeys } from "./views/stuck-keys.tsx";
import { LiveTail } from "./views/tail.tsx";

const VIEWS = new Map<string, [title: string, FunctionComponent<ViewProps>]>([
  ["overview", ["Overview", Overview]],
  ["group", ["Group", Group]],
  ["key", ["Key", KeySearch]],
  ["stuck", ["Stuck keys", StuckKeys]],
  ["dead", ["Dead letters", DeadLetters]],
  ["tail", ["Live tail", LiveTail]],
  ["routing", ["Routing", Routing]],
  ["sagas", ["Sagas", Sagas]],
]);

/** The parameters that say what a view is about. */
const SUBJECTS = ["name", "group", "saga", "key", "pattern", "search"];

function NoSuchView(): VNode {
  return (
    <section class="card">
      <Empty icon="search" title="There is no such view" />
    </section>
  );
}

function FindKey({ route: { view, params } }: { route: Route }): VNode {
  const submit = (event: Event): void => {
    event.preventDefault();
    goTo("key", { key: String(new FormData(event.currentTarget as HTMLFormElement).get("key")) });
  };
  return (
    <form class="find" aria-label="Key search" onSubmit={submit}>
      <Icon name="search" />
      <Field key={view} name="key" label="Find a key" applied={(view === "key" && params.key) || ""} />
    </form>
  );
}

function Tabs({ live, route }: { live: Live; route: Route }): VNode {
  const groups = live.state?.groups ?? [];
  const current = route.view === "group" ? "overview" : route.view;
  const tab = (view: View, amount = 0, tone = ""): VNode => (
    <a href={linkTo(view)} aria-current={view === current ? "page" : undefined}>
      {VIEWS.get(view)?.[0]}
      {amount > 0 && <span class={`badge ${tone}`}>{compact(amount)}</span>}
    </a>
  );
  const dead = sum(groups, (group) => group.dead);
  return (
    <nav aria-label="Views">
      {tab("overview")}
      {tab("stuck", sum(groups, stuckCountOf), "warn")}
      {tab("dead", dead, "bad")}
      {tab("tail")}
      {tab("routing")}
      {live.state?.hasStore && tab("sagas")}
    </nav>
  );
}

export function App(): VNode {
  const [live, refresh] = useLive();
  const [dark, toggleTheme] = useTheme();
  const route = useRoute();
  const { state, history, problem } = live;
  const [label, Current] = VIEWS.get(route.view) ?? ["No such view", NoSuchView];
  const subject = SUBJECTS.flatMap((name) => route.params[name] ?? []).join(" ");
  const title = [problem && "Disconnected", subject ? `${label}: ${subject}` : label, state?.title, "lanebus"];
  const main = useRef<HTMLElement>(null);

  useEffect(() => {
    document.title = visible(title.filter(Boolean).join(" · "));
  }, title);
  useEffect(() => {
    scrollTo(0, 0);
    // The link that was followed may be gone, and the keyboard's place with it.
    if (state && document.activeElement === document.body) main.current?.focus({ preventScroll: true });
  }, [route.view]);

  return (
    <Contact.Provider value={{ readAt: state?.at, problem }}>
      <header class="top">
        <div class="brand">
          <span class="logo">
            <Icon name="lanes" />
          </span>
          lanebus
          {state?.title && <span class="title">{state.title}</span>}
        </div>
        <Tabs live={live} route={route} />
        <FindKey route={route} />
        <div class="status">
          {state?.readOnly && <span class="chip">Read-only</span>}
          {problem ? <Pill tone="bad" label="Disconnected" /> : state && <Pill tone="good" label="Live" />}
          <button
            type="button"
            class="quiet"
            aria-label={`Use the ${dark ? "light" : "dark"} theme`}
            onClick={toggleTheme}
          >
            <Icon name={dark ? "sun" : "moon"} />
          </button>
        </div>
      </header>
      <ContactLost />
      <main ref={main} tabIndex={-1} class={problem && state ? "stale" : undefined}>
        {state ? (
          <Current
            state={state}
            samples={history.samples}
            disconnected={problem !== undefined}
            params={route.params}
            refresh={refresh}
          />
        ) : (
          <section class="card" role="status">
            {problem ? (
              <Empty icon="alert" tone="bad" title="Cannot read the bus">
                {problem} Trying again…
              </Empty>
            ) : (
              <Empty icon="pulse" title="Connecting…" />
            )}
          </section>
        )}
      </main>
    </Contact.Provider>
  );
}
