# Sets up a session's shell, which reads its lines from the supervisor on stdin and answers there too.
#
# The shell is interactive, because only then does it outlive an error, or drop a line at SIGINT. Each line runs
# as the PROMPT_COMMAND, where bash does not announce its background jobs. Between lines, output goes nowhere.
# Text that is read anew each time has backslashes, which keep a line's aliases away from it.
set +H +o history -E
history -c
shopt -u promptvars checkwinsize
shopt -s execfail
unset HISTFILE MAILCHECK PROMPT_COMMAND PS0 PS1 PS2
__cavetrio_status=0 __cavetrio_running= __cavetrio_is_open= __cavetrio_stop= __cavetrio_sigint= __cavetrio_no_err=

__cavetrio_return() { builtin return "$1"; }

# Only in a sourced file does it forget the commands that have finished, which would each keep a job number.
__cavetrio_eval='\__cavetrio_return "$__cavetrio_last" && \builtin :; \builtin eval -- "$__cavetrio_line" <&1 >&60 2>&61 59<&- 60>&- 61>&-'

# The pipes are opened beforehand: bash forgets to undo a command's redirections if a trap interrupts one.
__cavetrio_open() {
    command exec 60>|"$__cavetrio_stdout" 61>|"$__cavetrio_stderr" 59<<<"$__cavetrio_eval" && __cavetrio_is_open=1
}

__cavetrio_run='\builtin unset PROMPT_COMMAND
\builtin export -n __cavetrio_line
__cavetrio_last=$__cavetrio_status __cavetrio_status=126
if [[ $__cavetrio_is_open ]] || \__cavetrio_open; then
    __cavetrio_running=1
    \builtin source /proc/self/fd/59
    __cavetrio_status=$? __cavetrio_running=
fi
\builtin unset PROMPT_COMMAND PS0 PS1 PS2'

# Reports the line's status under the name in $1.
__cavetrio_end() {
    __cavetrio_failure=$?
    # Bash drops a line by itself if it cannot fork, or if a program that it waits for dies of SIGINT.
    [[ ! $__cavetrio_running ]] || __cavetrio_status=$((__cavetrio_failure ? __cavetrio_failure : 1))
    __cavetrio_running= __cavetrio_is_open=
    builtin set +e  # with it, a typing mistake in any later line would end the shell
    if [[ $__cavetrio_stop$__cavetrio_sigint ]]; then __cavetrio_recover; fi
    command exec 59<&- 60>&- 61>&-
    builtin unset PROMPT_COMMAND PS0 PS1 PS2 TMOUT
    builtin printf '%s %d\n' "$1" "$__cavetrio_status" >&0
}

__cavetrio_drop_line() {
    __cavetrio_running= __cavetrio_sigint=$(builtin trap -p INT)
    builtin trap - INT
    builtin kill -INT "$$"
    builtin :
}

# Puts back what dropping the line took away, and finds out whether the trap for ERR still fires.
__cavetrio_recover() {
    __cavetrio_no_err=1
    builtin false
    builtin eval "$__cavetrio_sigint"
    __cavetrio_stop= __cavetrio_sigint=
}

# Under `set -e`, a failure ends the line rather than the shell. So does a `wait` that the signal below has
# cut short, as bash may lose that signal's trap when a child ends at the same moment.
trap '{
    __cavetrio_failure=$? __cavetrio_no_err=
    [[ $__cavetrio_failure != 190 || $BASH_COMMAND != wait* ]] || __cavetrio_stop=130
    if [[ $__cavetrio_running && $BASHPID = $$ && ( $__cavetrio_stop || $- = *e* ) ]]; then
        \builtin set +e
        __cavetrio_status=${__cavetrio_stop:-$__cavetrio_failure}
        \__cavetrio_drop_line
    fi
} 2>/dev/null' ERR

# A line is stopped with this signal. Its trap may run inside the one above, which would never fire again if
# the line were dropped from there. So it leaves the dropping to that trap, unless that is gone.
trap '{
    if [[ $__cavetrio_running ]]; then
        \builtin set +e
        __cavetrio_stop=130 __cavetrio_status=130
        \builtin false
        [[ ! $__cavetrio_no_err ]] || \__cavetrio_drop_line
        case $(\builtin trap -p ERR; \builtin echo listed) in
            *__cavetrio_*) ;;
            *listed) \__cavetrio_drop_line ;;
        esac
    fi
} 2>/dev/null' 62
