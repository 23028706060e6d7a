import type { FunctionComponent, VNode } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { stuckCountOf } from "./condition.ts";
import { clock, compact, sum } from "./format.ts";
import { Empty, Notice, Pill } from "./parts/basics.tsx";
import { Icon } from "./parts/icon.tsx";
import { linkTo, type Route, useRoute, type View } from "./route.ts";
import { type Live, useLive, type ViewProps } from "./use-live.ts";
import { useTheme } from "./use-theme.ts";
import { DeadLetters } from "./views/dead-letters.tsx";
import { Group } from "./views/group.tsx";
import { Overview } from "./views/overview.tsx";
import { Routing } from "./views/routing.tsx";
import { Sagas } from "./views/sagas.tsx";
import { StuckKeys } from "./views/stuck-keys.tsx";
import { LiveTail } from "./views/tail.tsx";

const VIEWS = new Map<string, FunctionComponent<ViewProps>>([
  ["group", Group],
  ["stuck", StuckKeys],
  ["dead", DeadLetters],
  ["tail", LiveTail],
  ["routing", Routing],
  ["sagas", Sagas],
]);

function Tabs({ live, route }: { live: Live; route: Route }): VNode {
  const groups = live.state?.groups ?? [];
  const current = route.view === "group" || !VIEWS.has(route.view) ? "overview" : route.view;
  const tab = (view: View, label: string, amount = 0, tone = ""): VNode => (
    <a href={linkTo(view)} aria-current={view === current ? "page" : undefined}>
      {label}
      {amount > 0 && <span class={`badge ${tone}`}>{compact(amount)}</span>}
    </a>
  );
  const dead = sum(groups, (group) => group.dead);
  return (
    <nav aria-label="Views">
      {tab("overview", "Overview")}
      {tab("stuck", "Stuck keys", sum(groups, stuckCountOf), "warn")}
      {tab("dead", "Dead letters", dead, "bad")}
      {tab("tail", "Live tail")}
      {tab("routing", "Routing")}
      {live.state?.hasStore && tab("sagas", "Sagas")}
    </nav>
  );
}

export function App(): VNode {
  const [live, refresh] = useLive();
  const [dark, toggleTheme] = useTheme();
  const route = useRoute();
  const { state, samples, problem } = live;
  const Current = VIEWS.get(route.view) ?? Overview;
  const main = useRef<HTMLElement>(null);

  useEffect(() => {
    document.title = [problem && "Disconnected", state?.title, "lanebus"].filter(Boolean).join(" · ");
  }, [problem, state?.title]);
  useEffect(() => {
    scrollTo(0, 0);
    // The link that was followed may be gone, and the keyboard's place with it.
    if (state && document.activeElement === document.body) main.current?.focus({ preventScroll: true });
  }, [route.view]);

  return (
    <>
      <header class="top">
        <div class="brand">
          <span class="logo">
            <Icon name="lanes" />
          </span>
          lanebus
          {state?.title && <span class="title">{state.title}</span>}
        </div>
        <Tabs live={live} route={route} />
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
      <main ref={main} tabIndex={-1} class={problem && state ? "stale" : undefined}>
        {problem && state && (
          <Notice tone="bad" role="alert">
            <strong>Showing what was read at {clock(state.at)}.</strong> {problem} Trying again…
          </Notice>
        )}
        {state ? (
          <Current
            state={state}
            samples={samples}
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
    </>
  );
}
